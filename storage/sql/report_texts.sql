-- What the map shows on hover.
SELECT sample_id, source, language, topic,
       regexp_replace(left(question, 240), '[[:cntrl:]]', ' ', 'g') || if(length(question) > 240, '…', '') AS question
FROM samples SEMI JOIN points USING (run, sample_id)
WHERE run = $1
ORDER BY sample_id;
