"""`write`: weights as a file or a folder that their next reader loads."""
