"""From facts about a model and a machine to a Plan and its speed."""
