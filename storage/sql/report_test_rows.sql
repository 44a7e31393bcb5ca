SELECT sample_id, id, source, coalesce(language, 'unknown') AS language, history, question, choices, answer,
       to_json(s) -> 'tool_turns' AS tool_turns  -- the first release's database has no such column
FROM samples s
WHERE run = $1 AND split = 'test'
ORDER BY source, sample_id;
