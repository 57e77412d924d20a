"""Records of what each pass did, their writer and their cache."""
