ROUTES = {
    "public": "api:openapi",
    "token": """api:models api:model api:chat_completions api:completions api:embeddings api:v1 api:api api:responses
        api:messages api:count_tokens""",
    "admin": "api:stored",
}
API = {
    "user": """list_stored_completions get_stored_completion update_stored_completion delete_stored_completion
        list_stored_messages give_feedback get_response delete_response""",
    "admin": """create_file list_files get_file get_file_content delete_file create_fine_tuning_job
        list_fine_tuning_jobs get_fine_tuning_job cancel_fine_tuning_job list_fine_tuning_events list_all_completions
        freeze_completions list_datasets import_dataset get_dataset list_skipped_rows export_dataset delete_dataset
        set_test_set
        list_models add_model get_model change_model delete_model list_matches start_match get_match decide_match
        list_evaluations start_evaluation start_suite get_evaluation list_evaluation_items delete_evaluation
        train improve estimate_improve derive_dataset label_dataset export_model download_export""",
}
