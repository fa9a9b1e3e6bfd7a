"""The processes of a job: how they start, meet, talk and watch each other. It knows nothing of models."""
