# The defaults. `ros2 param set` changes all but the address, the key, the topics and the period.
/**:
  ros__parameters:
    # Or the path of the service's Unix socket.
    address: "http://127.0.0.1:8000"
    # A file that holds only the key. Without one, the key is $EDGESPEC_API_KEY.
    api_key_file: ""
    # A goal is aborted if the service sends nothing for this long.
    timeout_s: 600.0

    system_prompt: ""
    # 0 and -1 leave these to the model.
    max_tokens: 0
    temperature: -1.0
    # Thinking delays the first word. "" leaves it to the model; or low, medium or high.
    reasoning_effort: "none"

    # Of the questions on ~/question. Lower is sooner.
    question_priority: 0
    # Their chat is forgotten after this long a silence. 0 keeps no history.
    forget_after_s: 120.0

    # One of these turns the camera on: a sensor_msgs/Image, or a sensor_msgs/CompressedImage.
    image_topic: ""
    compressed_image_topic: ""
    # How many tokens a frame gets: low or high. auto leaves it to the service.
    image_detail: "auto"
    # A question is refused if the newest frame is older.
    image_max_age_s: 2.0

    diagnostics_period_s: 1.0
