"""Tables, plots and the report, made from records alone.

`variants` groups a study's records, `results` turns them into one DataFrame, the tables and plots
are views of that frame, `writers` puts a table into each format, and `report` makes a page of all.
"""
