"""From predictions to a decision: multiple-choice scores, the judge, and the report."""
