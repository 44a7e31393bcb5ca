-- Each system's mean score by the language of the question. A failed verdict is not counted in n.
CREATE VIEW history.language_scores AS
SELECT a.run, run_id, system, partition_id, representation, layer, k, regime,
       coalesce(language, 'unknown') AS language, scorer, count(score)::INTEGER AS n,
       (count(*) - count(score))::INTEGER AS failed, avg(score) AS score
FROM history.answers a JOIN history.samples USING (run_id, sample_id)
GROUP BY ALL;

CREATE VIEW main.language_scores AS
SELECT * EXCLUDE (run_id) FROM history.language_scores SEMI JOIN main.runs USING (run_id);
