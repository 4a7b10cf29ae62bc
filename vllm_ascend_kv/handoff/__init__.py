"""The prefill-to-decode protocol. Its state machines do no I/O and are given the time."""
