"""Knowledge distillation: training the edited model to match the unedited one, or another teacher."""
