"""Find the final answer in a reply, and compare it with a reference.

Replies are untrusted, so every scan is linear: a pattern either cannot backtrack or sees a window of bounded size.
"""
