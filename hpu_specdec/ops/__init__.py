"""Pure tensor functions in fixed shapes. They need only torch and never read the device.

Shapes are written with these letters throughout the package:

    B  requests in a pass              H    hidden size
    W  query length, with padding      F    size of a token's aux hidden states
    T  tokens in a pass, often B * W   V    vocabulary
    N  KV blocks of the whole pass     Hq   query heads
    S  tokens in a block               Hkv  key/value heads
    P  blocks in the cache             D    size of a head
    K  depths of a tree, k + 1         M    tokens in all of a request's bad words
    A  nodes that a drafter keeps at each depth

A module that needs more defines them itself.
"""
