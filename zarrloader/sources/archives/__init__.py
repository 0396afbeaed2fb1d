"""Files that lie inside archives and compressed files. They are read in place, and never unpacked under their names."""
