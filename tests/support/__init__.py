"""What tests share: small data sets, short ways to make a module, and the programs that they launch."""
