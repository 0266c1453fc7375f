"""Graders: functions that compare a reply with a reference or a constraint."""
