"""From a table's columns to a task and its examples."""
