"""The steps of reading a reply: its words, the options that it mentions, its stance on each, and the decision."""
