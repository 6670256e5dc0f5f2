"""What both IRs and the runtime share: types, sizes, scalar functions and origins."""
