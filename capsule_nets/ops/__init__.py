"""Dynamic and EM routing, and faster forms of convolution. Each is tested against its definition."""
