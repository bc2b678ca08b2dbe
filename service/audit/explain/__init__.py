"""Explains the state of one container or application.

`explanation` builds the response. `event_timeline` loads the relevant events and groups them into
steps, `event_messages` formats each step, and `attempts` lists the attempts. `decision_details`
reruns the scheduler on a past state to show the inputs of a decision. `dry_run` explains a
submission without committing it.
"""
