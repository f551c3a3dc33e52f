name: memmap
