-- For a private copy of the database. The views show the latest run of each name and flow, so removing the
-- others makes them show the run with this id.
DELETE FROM stored.runs other
USING stored.runs wanted
WHERE wanted.run_id = $1 AND other.run_id != $1 AND other.run = wanted.run AND other.flow = wanted.flow;
