"""What `status` and `history` find, and the forms in which they show it.

Gathering is apart from showing, and only the modules that draw a screen import `rich`.
"""
