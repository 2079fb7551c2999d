"""Where a machine is read from: this host, a preset or a saved file. `topology.load` picks one."""
