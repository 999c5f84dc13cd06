// Calls the packed model: call-my_classifier FOLDER TEXT...
#include <dshost/infer.hpp>
#include <iomanip>
#include <iostream>

int main(int count, char** words) try {
  if (count < 3) throw std::invalid_argument("give the packed folder and some texts");
  const dshost::Predictor model(words[1]);
  const dshost::Prediction answer = model.predict(std::span(words + 2, count - 2));

  const auto labels = answer.texts("label");
  const auto confidence = answer.values<float>("confidence");
  for (size_t i = 0; i < labels.size(); ++i) {
    std::cout << labels[i] << '\t' << std::setprecision(9) << confidence[i] << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
