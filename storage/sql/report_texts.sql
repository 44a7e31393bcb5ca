-- What the map shows on hover.
SELECT sample_id, source, language, topic, if(length(question) > 240, left(question, 240) || '…', question) AS question
FROM samples SEMI JOIN points USING (run, sample_id)
WHERE run = $1
ORDER BY sample_id;
