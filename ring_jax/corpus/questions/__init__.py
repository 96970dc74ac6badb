"""Training questions: the user's, a teacher's and rule-made ones."""
