"""One job stage by stage, and its folder; a sweep of jobs; a goal's search."""
