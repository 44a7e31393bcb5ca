"""The flows, their config and the command line. Start reading at `pipeline`."""
