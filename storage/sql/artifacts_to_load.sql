-- Each artifact once, with the name of a latest run that shows it, if there is one.
SELECT stage, key, min(latest.run)
FROM stored.run_artifacts LEFT JOIN stored.latest USING (run_id)
GROUP BY ALL
ORDER BY ALL;
