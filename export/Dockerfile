# Build in the directory that `nin export` wrote:
#   docker build -t classifier .
#   docker run -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 classifier
# To batch requests, add these flags to `docker run`. A file that `encoded` cannot decode then fails its whole batch.
#   --model_config_file=/config/models.config --enable_batching --batching_parameters_file=/config/batching.config
FROM tensorflow/serving:2.21.0
COPY savedmodel /models/nin
COPY models.config batching.config /config/
CMD ["--model_config_file=/config/models.config"]
