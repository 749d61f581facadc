"""Engine commands, servers, and the serving benchmark."""
