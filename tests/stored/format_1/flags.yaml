max_steps: 5
per_device_train_batch_size: 2
learning_rate: 0.05
enable_tensorboard: false
