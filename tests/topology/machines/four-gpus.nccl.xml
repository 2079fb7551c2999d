<!-- The invented machine of four-gpus.txt, in NCCL's form. -->
<system version="1">
  <cpu numaid="0" affinity="0000000f,ff000fff">
    <pci busid="0000:11:00.0" class="0x060400">
      <pci busid="0000:13:00.0" class="0x030200" vendor="0x10de" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="80"><nvlink target="0000:21:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:14:00.0" class="0x020700">
        <nic><net name="mlx5_4" speed="200000" port="1" gdr="1"/></nic>
      </pci>
    </pci>
    <pci busid="0000:21:00.0" class="0x030200" vendor="0x10de" link_speed="" link_width="0">
      <gpu dev="1" sm="80"><nvlink target="0000:13:00.0" count="12" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:22:00.0" class="0x030200" vendor="0x10de">
      <gpu dev="2" sm="80"><nvlink target="0000:85:00.0" count="1" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:02:00.0" class="0x030000" vendor="0x1a03"/>
    <nic><net name="docker0" speed="10000" port="0" gdr="0"/></nic>
  </cpu>
  <cpu numaid="1" affinity="0000fff0,00fff000">
    <pci busid="0000:81:00.0" class="0x060400">
      <pci busid="0000:83:00.0" class="0x060400">
        <pci busid="0000:85:00.0" class="0x030200" vendor="0x10de">
          <gpu dev="3" sm="80"><nvlink target="0000:22:00.0" count="1" tclass="0x030200"/></gpu>
        </pci>
      </pci>
      <pci busid="0000:88:00.0" class="0x020000">
        <nic><net name="ibp9s0" speed="100000" port="1" gdr="1"/></nic>
      </pci>
    </pci>
  </cpu>
</system>
