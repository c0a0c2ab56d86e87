"""The guard, as a plug-in for other agent frameworks. Each plug-in needs the extra that is named after it."""
