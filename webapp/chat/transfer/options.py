from webapp.jobs.options import JobOptions, define_option


class ChatImportJob(JobOptions):
    file: str = define_option(internal=True)  # the storage key of the upload
