SELECT sample_id, question, topic, tagger FROM samples WHERE run = $1 ORDER BY sample_id;
