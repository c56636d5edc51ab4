"""Carries a request to another format, and its reply back, through one neutral form.

A request is read into `NeutralRequest`, put in order by `history`, and written for the target.
A reply, whole or streamed, is read into an `answer.Answer` and written for the caller.
This package knows formats. What one provider or model rejects is for `resilience.fitting` to know,
and so is reasoning effort, which no format can write without knowing the model.
"""
