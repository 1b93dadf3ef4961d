"""Reading and writing files: formats, labels, masks and output folders."""
