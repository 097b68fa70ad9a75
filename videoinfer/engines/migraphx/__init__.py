"""The MIGraphX engine. It has been run against a stand-in only, never on an AMD GPU."""
