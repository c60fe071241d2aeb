"""The MTP heads that come with a target."""
