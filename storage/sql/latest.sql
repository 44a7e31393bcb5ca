-- The latest execution of each run name.
CREATE VIEW main.runs AS
FROM history.runs QUALIFY row_number() OVER (PARTITION BY run ORDER BY started DESC, run_id DESC) = 1;

CREATE VIEW main.samples AS
SELECT * EXCLUDE (run_id) FROM history.samples SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.funnel_curves AS
SELECT * EXCLUDE (run_id) FROM history.funnel_curves SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.partitions AS
SELECT * EXCLUDE (run_id) FROM history.partitions SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.assignments AS
SELECT * EXCLUDE (run_id) FROM history.assignments SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.adapters AS
SELECT * EXCLUDE (run_id) FROM history.adapters SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.answers AS
SELECT * EXCLUDE (run_id) FROM history.answers SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.scores AS
SELECT * EXCLUDE (run_id) FROM history.scores SEMI JOIN main.runs USING (run_id);
