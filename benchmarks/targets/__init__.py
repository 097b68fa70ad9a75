"""The speed targets: whole jobs and servers, run by their commands and watched from outside."""
