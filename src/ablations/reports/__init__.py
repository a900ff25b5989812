"""Tables, plots and the report, made from records alone.

`variants` groups a study's records, `results` turns them into one DataFrame, the tables and plots
are views of that frame, and `writers` puts a table into each format.
"""
