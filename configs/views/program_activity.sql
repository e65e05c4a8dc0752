SELECT program_id, count(*) AS instructions,
  count(*) FILTER (WHERE first_of_program) AS transactions,
  count(*) FILTER (WHERE first_of_program AND NOT success) AS failed
FROM instructions GROUP BY program_id
