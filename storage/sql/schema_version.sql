-- The hash of the scripts that made this database.
SELECT comment FROM duckdb_tables() WHERE schema_name = 'stored' AND table_name = 'runs';
