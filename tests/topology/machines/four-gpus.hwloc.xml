<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<!-- The invented machine of four-gpus.txt, in hwloc's form. -->
<topology version="2.0">
 <object type="Machine" cpuset="0x0000ffff,0xffffffff" nodeset="0x00000003">
  <object type="Package" gp_index="2" cpuset="0x0000000f,0xff000fff" nodeset="0x00000001">
   <object type="Core" cpuset="0x01000001" nodeset="0x00000001"/>
   <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[10-14]">
    <object type="Bridge" bridge_type="1-1" pci_busid="0000:10:01.0">
     <object type="Bridge" bridge_type="1-1" pci_busid="0000:11:00.0">
      <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:00.0">
       <object type="PCIDev" gp_index="20" pci_busid="0000:13:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
        <object type="OSDev" name="cuda3" osdev_type="5"><info name="CUDAGlobalMemorySize" value="83886080"/></object>
        <object type="OSDev" gp_index="30" name="nvml0" osdev_type="1"><info name="GPUModel" value="NVIDIA A100 80GB PCIe"/></object>
       </object>
      </object>
      <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:01.0">
       <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00">
        <object type="OSDev" name="mlx5_4" osdev_type="3"><info name="Port1State" value="1"/><info name="Port2State" value="4"/></object>
       </object>
      </object>
     </object>
    </object>
   </object>
   <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[20-22]">
    <object type="Bridge" bridge_type="1-1" pci_busid="0000:20:01.0">
     <object type="PCIDev" gp_index="21" pci_busid="0000:21:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
      <object type="OSDev" name="cuda2" osdev_type="5"><info name="CUDAGlobalMemorySize" value="83886080"/></object>
      <object type="OSDev" gp_index="31" name="nvml1" osdev_type="1"><info name="GPUModel" value="NVIDIA A100 80GB PCIe"/></object>
     </object>
    </object>
    <object type="Bridge" bridge_type="1-1" pci_busid="0000:20:02.0">
     <object type="PCIDev" gp_index="22" pci_busid="0000:22:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
      <object type="OSDev" name="cuda1" osdev_type="5"><info name="CUDAGlobalMemorySize" value="83886080"/></object>
      <object type="OSDev" gp_index="32" name="nvml2" osdev_type="1"><info name="GPUModel" value="NVIDIA A100 80GB PCIe"/></object>
     </object>
    </object>
   </object>
  </object>
  <object type="Package" gp_index="3" cpuset="0x0000fff0,0x00fff000" nodeset="0x00000002">
   <object type="Core" cpuset="0x00000010,0x00001000" nodeset="0x00000002"/>
   <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[80-88]">
    <object type="Bridge" bridge_type="1-1" pci_busid="0000:80:01.0">
     <object type="Bridge" bridge_type="1-1" pci_busid="0000:81:00.0">
      <object type="Bridge" bridge_type="1-1" pci_busid="0000:82:00.0">
       <object type="Bridge" bridge_type="1-1" pci_busid="0000:83:00.0">
        <object type="Bridge" bridge_type="1-1" pci_busid="0000:84:00.0">
         <object type="PCIDev" gp_index="23" pci_busid="0000:85:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
          <object type="OSDev" name="cuda0" osdev_type="5"><info name="CUDAGlobalMemorySize" value="83886080"/></object>
          <object type="OSDev" gp_index="33" name="nvml3" osdev_type="1"><info name="GPUModel" value="NVIDIA A100 80GB PCIe"/></object>
         </object>
        </object>
       </object>
      </object>
      <object type="Bridge" bridge_type="1-1" pci_busid="0000:82:01.0">
       <object type="PCIDev" pci_busid="0000:88:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00">
        <object type="OSDev" name="ibp9s0" osdev_type="3"><info name="Port1State" value="1"/><info name="Port2State" value="4"/></object>
       </object>
      </object>
     </object>
    </object>
   </object>
  </object>
 </object>
 <distances2hetero nbobjs="4" name="NVLinkBandwidth">
  <indexes>OSDev:30 OSDev:31 OSDev:32 OSDev:33 </indexes>
  <u64values>1000000 300000 0 0 300000 1000000 0 0 </u64values>
  <u64values>0 0 1000000 25000 0 0 25000 1000000 </u64values>
 </distances2hetero>
</topology>
