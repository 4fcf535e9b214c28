"""Turns rows into token ids and loss masks.

`examples` makes the training sequences of a row. It tokenizes through `codec`, which sampling uses
too. The codec escapes the control tokens in messages (`escapes`), and has the chat template render
prompts (`turns`) and answers (`answers`), with their reasoning (`thoughts`).
"""
