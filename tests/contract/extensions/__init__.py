"""A verb and a sink as a contributor would add them: one file each. See CONTRIBUTING.md."""
