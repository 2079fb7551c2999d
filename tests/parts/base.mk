# Real third-party parts that the tests run against, each in a folder of its own under .parts/.
NVSHMEM_VERSIONS := 3.1.7 3.9.1
PARTS += $(NVSHMEM_VERSIONS:%=.parts/nvshmem-%)

.parts/nvshmem-%: | $(VENV)/.installed
	rm -rf $@.new
	$(BIN)/pip install --quiet --no-deps --target $@.new nvidia-nvshmem-cu12==$*
	mv $@.new $@

# Debian's Podman is too old to pass GPUs through its API.
ifneq ($(shell command -v micromamba),)
PARTS += .parts/podman
endif

.parts/podman:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'podman>=5.4'
