"""Takes the weights out of a Lightning .ckpt or a .pt state dict, for `dshost --init-from`."""
