/* A stand-in libgdrapi.so.2, the user's half of GDRCopy's GPU driver. */
void *gdr_open(void) { return 0; }
