"""recipe=auto: finds the mixture of schemes that best meets a goal."""
