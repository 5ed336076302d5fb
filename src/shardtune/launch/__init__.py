"""Starting the ranks, and watching that none of them stalls."""
