SELECT sample_id, id, source, coalesce(language, 'unknown') AS language, history, question, choices, answer,
       tool_turns
FROM samples
WHERE run = $1 AND split = 'test'
ORDER BY source, sample_id;
